"""The simulator: requests, costs and limits in, timestamps out. No other code plays a serving system forward.

`system` describes what is simulated, `scheduler` is one engine's step loop, and `simulation` joins engines by routers
and links. `docs/engine.md` has the model.
"""
