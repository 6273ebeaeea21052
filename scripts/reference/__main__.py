import logging

from scripts.reference import PAGES

logging.disable(logging.WARNING)  # The exporter would warn that it has no cards.
for path, current_text in PAGES.items():
    path.write_text(current_text())
