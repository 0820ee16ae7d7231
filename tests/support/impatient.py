"""The `batchwire` command, for which a worker hangs after two seconds."""

from batchwire_service.cli import main
from batchwire_service.stages.workers import pool

if __name__ == "__main__":
    pool.PATIENCE_SECONDS = 2
    main()
