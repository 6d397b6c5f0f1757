"""The top of the agent, and its two ways in: `boot` loads `agent.Agent`, and users call `api`.

It passes imported modules to the patching and the integrations, and gives each process a session.
"""
