"""`onchip bench`: cases, entrants and timing, then results, table and plot."""
