"""The parent side: pack a job, own its workers, take timed turns, judge the limits."""
