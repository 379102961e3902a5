"""``inspect`` and ``compare``: measuring models without changing them."""
