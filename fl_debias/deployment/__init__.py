"""Set up and serve a coordinator and real sites."""
