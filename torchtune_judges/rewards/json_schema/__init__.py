"""The JSON reward: `schemas` reads a row's schema, `validation` checks an answer, and `reward` joins them."""
