"""Why a wrong output is wrong."""
