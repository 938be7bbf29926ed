"""What every recipe shares: the ledger, margins, progress and the ending. It imports no torch."""
