"""The request table, what it stores, statistics and the wording of numbers. It imports nothing else of ours."""
