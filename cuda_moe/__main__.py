from cuda_moe.cli import main

main()
