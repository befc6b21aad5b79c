from mlx_moe.cli import main

main()
