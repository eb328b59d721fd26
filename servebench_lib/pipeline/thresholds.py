"""The thresholds by which a fit decides, each with its reason. `benchmarks/` shows what they are worth."""

MIN_REQUESTS = 20  # fewer cannot tell a line with outliers from a queue
SMALL_SAMPLE = 100  # below this, one of the many models tried fits by chance too often to name a close call

# Scatter is the spread of service times about their fitted cost, as a share of that cost.
POOR_SCATTER = 0.3  # real requests scatter up to 0.2 about the right model, and pure noise 0.55 or more
OUTLIER_Z = 4.0  # with 4 degrees of freedom, under 2% of inliers lie further out

SUPPORT = 0.6  # a stage is kept if this share of the requests that it delays then end as it predicts
CLEAR_LEAD = 2.0  # in penalised log-likelihood, over the best model without the cause: odds of 7 to 1
WORTH_NAMING = 0.02  # of the time; the shares of a run of some hundred requests are no more exact
SLOW_WORKER = 1.25  # a smaller difference between workers is not worth a repair
CAPACITY_ERROR = 0.02  # of an inferred KV cache size, beyond what resampling shows

# A client's timestamps can overlap a little more than the engine's own, and a preempted request seems to go on running.
CLEARLY_MORE = 1.5  # times a limit, which a run must exceed in order to contradict it
