"""Which NPC clusters a process may use (`visibility`), and its hold on them (`holder`)."""
