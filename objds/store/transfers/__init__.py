"""How many requests go to a server at once, in which order, and when one is asked again."""

from objds.store.transfers.queue import Transfers, count_moved, is_abandoned
from objds.store.transfers.traffic import Traffic, checked_workers, traffic_to
from objds.store.transfers.width import Width

__all__ = ["Traffic", "Transfers", "Width", "checked_workers", "count_moved", "is_abandoned", "traffic_to"]
