"""Which NPC clusters a process may use, and its hold on them."""
