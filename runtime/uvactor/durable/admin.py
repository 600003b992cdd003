"""What the `uvactor` command and the metrics use of the entities. It needs none of the entity classes."""

from ._archive import export_store, import_store, list_entities, read_entity
from ._statistics import Statistics, get_statistics

__all__ = ["Statistics", "export_store", "get_statistics", "import_store", "list_entities", "read_entity"]
