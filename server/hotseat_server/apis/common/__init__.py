"""What a `dialect` declares, and the wire fields and shapes that several have in common. It may import no dialect."""
