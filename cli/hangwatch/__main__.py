from hangwatch.main import main

main()
