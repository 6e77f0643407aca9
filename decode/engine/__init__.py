"""Runs many searches at once, and answers their requests in batches."""
