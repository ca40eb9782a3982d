"""The code reward: `tasks` reads a row's tests, `extraction` finds an answer's code, and `reward` runs it."""
