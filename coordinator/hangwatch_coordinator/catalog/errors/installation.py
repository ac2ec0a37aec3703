"""The rows for how a job was installed and started: packages, variables and files."""

from hangwatch_coordinator.catalog.errors.rows import (
    BAD_SETUP,
    BUG_THAT_MAY_PASS,
    SETUP_THAT_MAY_PASS,
    TYPE,
    row,
)

_ONE_WRITER = "Let one rank alone write, rename or delete it, and put a barrier after that."
_WRONG_PACKAGE = (
    "A package or a library is missing, or is not of the version that the job needs.",
    "Install it in the environment that the ranks run in, on every node.",
)

MISSING_NAMES = (
    row(
        r"(?:No module named|module) 'transformers_modules",
        SETUP_THAT_MAY_PASS,
        "A model's own code could not be loaded. Ranks that copy it to one cache at once can "
        "read it half written.",
        "Load the model on one rank first, and keep dots out of its folder's name.",
    ),
    row(
        r"^AttributeError: (?:partially initialized )?module '[\w.]+' has no attribute",
        BAD_SETUP,
        "A package lacks a name that the code uses. It is probably not of the version that the "
        "code was written for.",
        "Check the spelling, and install the versions that the code asks for.",
    ),
    row(r"ImportError: cannot import name|undefined symbol", BAD_SETUP, *_WRONG_PACKAGE),
)
"""These stand early, since the missing name may be that of another error, such as ReadTimeout."""

ROWS = (
    row(
        r"ImportError.*(?:/\.?triton/cache/|/torch_extensions/|/torchinductor_)\S*\.so: "
        r"(?:cannot open shared object file|file too short)",
        SETUP_THAT_MAY_PASS,
        "A compiled kernel or extension could not be loaded from its cache. Another rank was still "
        "writing it, or its build had failed.",
        "Look for a compiler's error in the other ranks' logs. If there is none, put "
        "TRITON_CACHE_DIR and TORCH_EXTENSIONS_DIR on a local disk.",
    ),
    row(
        rf"{TYPE}(?:ModuleNotFound|Import|PackageNotFound)Error"
        r"|cannot open shared object file|version `GLIBC\w*[\d._]+' not found"
        r"|doesn't have NCCL built in|without libuv support|Numpy is not available"
        r"|operator \w+::\w+ does not exist|cuDNN version incompatibility|CUDA Setup failed"
        r"|python[\d.]*: No module named|MKL_THREADING_LAYER=INTEL is incompatible"
        r"|(?:torchrun|python[\d.]*|deepspeed|accelerate|mpirun): command not found"
        r"|compiled with different CUDA|Couldn't load custom C\+\+ ops|doesn't have MPI built in"
        r"|may indicate binary incompatibility|does not exist or is not currently imported"
        r"|Failed to import \S+ because of the following error(?!.*Errno)|OMP: Error #15"
        r"|Cannot find a working triton|Could not load libtorchcodec|Please use the NLTK Downloader"
        r"|(?:Error|Exception): .*(?:not installed|pip install|[Pp]lease install)",
        BAD_SETUP,
        *_WRONG_PACKAGE,
    ),
    row(
        r"Error building extension|Ninja is required|CUDA_HOME (?:does not exist|environment)"
        r"|CUDAMismatchException|Failed to find C compiler|detected CUDA version .* mismatches"
        r"|fatal error: \S+\.h: No such file|has no attribute 'ds_opt_ada",
        BAD_SETUP,
        "An extension could not be compiled on the node.",
        "Read the compiler's error above it. Install ninja, a compiler, and the CUDA toolkit of "
        "`torch.version.cuda`.",
    ),
    row(
        r"environment variable \w+ expected, but not set|rendezvous: \w+ (?:number"
        r"|parameter) missing|^KeyError: '(?:(?:LOCAL_)?RANK|WORLD_SIZE|MASTER_(?:ADDR|PORT)"
        r"|SLURM_\w+)'",
        BAD_SETUP,
        "The script lacks a variable or setting that a launcher gives, as when it is started "
        "without that launcher.",
        "Start it with torchrun, or set what the error names.",
    ),
    row(
        r"unrecognized arguments: --local.rank",
        BAD_SETUP,
        "The launcher passes `--local-rank`, and the script does not take it.",
        "Start it with torchrun, and read LOCAL_RANK from the environment.",
        triggers=("unrecognized arguments",),
    ),
    row(
        r"\.py: error: (?:unrecognized arguments|the following arguments are required|argument -)"
        r"|can't open file '[^']*\.py'|MissingConfigException|ConfigCompositionException"
        r"|MissingMandatoryValue|validation errors? for \w*Config|Error locating target"
        r"|yaml\.\w+\.\w+Error|omegaconf\.errors\.Interpolation|api_key not configured"
        r"|No API key configured|4000 series doesn't support faster"
        r"|No slot '\d+' specified on host|not enough slots available in the system"
        r"|Host key verification failed",
        BAD_SETUP,
        "The job's command line or its configuration is not valid.",
        "Correct what the error names.",
        triggers=(".py: error: ", "can't open file '"),
    ),
    row(
        r"No such file or directory: '[^']*/\.metadata'",
        SETUP_THAT_MAY_PASS,
        "The checkpoint has no .metadata, which a save writes last. It is unfinished, as when a "
        "job was killed while saving, or the path is wrong.",
        "Resume from an earlier checkpoint, and choose only among folders that have .metadata.",
    ),
    row(
        r"Device or resource busy: '(?!.*\.nfs)|Text file busy",
        SETUP_THAT_MAY_PASS,
        "Another process was using that file, as when ranks share a cache on a network disk.",
        f"Keep caches such as TRITON_CACHE_DIR on a local disk. Otherwise: {_ONE_WRITER}",
    ),
    row(
        r"Directory not empty|^FileExistsError",
        BUG_THAT_MAY_PASS,
        "A file or folder was in the way. Often several ranks make, rename or delete the same one.",
        _ONE_WRITER,
    ),
    row(
        r"PytorchStreamReader failed|load persistent id instruction|could not find MARK"
        r"|invalid load key|pickle data was truncated"
        r"|Error while deserializing header|unexpected EOF, expected|Ran out of input"
        r"|truncated file: eof|image file is truncated|UnidentifiedImageError|BadZipFile"
        r"|Parquet magic bytes not found",
        SETUP_THAT_MAY_PASS,
        "A saved file is damaged or incomplete, as when a job was killed while saving, or it was "
        "read while it was being written. If this is a worker process that was just starting, its "
        "parent had died.",
        "Use an earlier checkpoint, or download the file again. Have readers wait for the writer.",
    ),
    row(
        rf"{TYPE}PermissionError|Read-only file system|File \S+ cannot be opened",
        SETUP_THAT_MAY_PASS,
        "The job could not open that path.",
        "Check its owner, its mode and the free space on that node, or choose another path.",
    ),
    row(
        rf"{TYPE}FileNotFoundError|No such file or directory|Parent directory \S+ does not exist"
        r"|does not appear to have a file named|Error no file named|Can't load (?:the )?\w+ (?:for"
        r"|of) '|DatasetNotFoundError|Error: (?:Dataset not found|Found 0 (?:files|images) in)",
        SETUP_THAT_MAY_PASS,
        "A file is missing. The path is wrong, this node does not have it, or another rank has "
        "deleted it or not written it yet.",
        f"Look for it on that node. If the job itself makes or removes it: {_ONE_WRITER}",
    ),
)
