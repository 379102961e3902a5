"""Numerical solvers on plain arrays, with no graph in sight."""
