from muond.cli import main

raise SystemExit(main())
