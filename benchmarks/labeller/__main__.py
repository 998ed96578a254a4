from benchmarks.labeller.command import main

if __name__ == "__main__":
    main()
