"""The steps from the text of an upstream's page to readings: parsing, splitting into engines, and judging figures."""
