"""Works out what jobs cost. SkyPilot has no cost for a job, only one for each cluster that has been up."""
