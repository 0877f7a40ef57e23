"""The survey does all the guessing about data, and returns what it decided as a `DataPlan`.

For each source it selects files by their names (`selection`), decides whether to stream them (`streaming`),
finds each one's layout and columns (`tables`, `columns`), takes stock of every record (`inventory`), and
chooses what validates (`validation`).
"""
