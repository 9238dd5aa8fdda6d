from vlmdemo.cli import main

raise SystemExit(main())
