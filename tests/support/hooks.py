"""Users' own hooks, in a module that a triggerer can import."""

from airflow.sdk import Connection

from airflow_sky.hooks import SkyHook, SkyletHook


class SkyHookAt(SkyHook):
    """Takes its connection id for the server's address, so that the provider's own hook would find nothing."""

    @classmethod
    def get_connection(cls, conn_id):
        return Connection(conn_id=conn_id, conn_type=cls.conn_type, host=conn_id)


class SkyletHookAt(SkyletHook):
    @classmethod
    def get_connection(cls, conn_id):
        return Connection(conn_id=conn_id, conn_type=cls.conn_type, host=conn_id)
