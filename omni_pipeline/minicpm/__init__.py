"""MiniCPM-o 4.5's logic, written once over the interfaces in `interfaces.py`."""
