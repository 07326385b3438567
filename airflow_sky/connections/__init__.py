"""Reads Airflow's connections, and opens the clients and the backends behind them."""
