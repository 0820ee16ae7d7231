from batchwire_service.cli import main

main()
