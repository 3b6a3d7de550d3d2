"""Why an output is wrong.

`search` peels one fault at a time off the wrong elements. Solvers read what the device did out of a small patch of
them; guesses run the call again with a mistake in it. `hypothesis` holds both to the same test.
"""
