from perdure.cli.main import main

if __name__ == "__main__":  # Helper processes import this too.
    main()
