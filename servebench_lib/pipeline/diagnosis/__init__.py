"""Which cause takes the most KV time, read off the fitted stages. `kv.diagnose` puts it into words."""
