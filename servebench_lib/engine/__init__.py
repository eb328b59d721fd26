"""The simulator: requests, costs and limits in, timestamps out. No other code plays a serving system forward.

`system` describes what is simulated, `scheduler` is one engine's step loop, `workers` puts a router before several,
and `simulation` joins those by links. `docs/methods.md` has the model.
"""
