"""The run folder and the deployment folders: what is stored where."""
