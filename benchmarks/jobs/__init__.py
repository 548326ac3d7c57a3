"""What runs inside the contenders' processes.

A job is a generator of samples: dicts with the `value` measured and the `seconds` that it took.
"""
