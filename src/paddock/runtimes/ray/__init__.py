"""The Ray runtime: replicas on Ray Serve, stages as Ray tasks.

The server talks to one actor on the head node, the agent, which does all that needs to be inside
the cluster. Requests do not pass through it: they go straight to a replica's own port.
"""
