/* Chooses the cases, and runs each in a process group of its own, under a time limit. */
#include "harness.h"

#include <dlfcn.h>
#include <fnmatch.h>
#include <getopt.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { MAX_CASES = 1024, MAX_WORDS = 64, SKIPPED = 77 };

const char *provider, *local_address = "127.0.0.1";
double patience = 20;

struct words {
	const char *word[MAX_WORDS];
	int count;
};

static struct test_case cases[MAX_CASES];
int default_mr_mode;
static int case_count, passed, failed, skipped;
static struct words providers, wanted, unwanted;
static bool strict, in_place, listing, verbose;

static const char usage[] =
	"Usage: %s [OPTION...] [PATTERN...]\n"
	"Runs the cases whose FILE/NAME holds one of the patterns (shell wildcards work), or all.\n\n"
	"  -p, --provider NAME  may be repeated (selvedge)\n"
	"  -x, --exclude PATTERN\n"
	"  -n, --node ADDRESS   the local address, or 'any' (127.0.0.1)\n"
	"  -m, --memory KIND    where buffers are (host)\n"
	"  -k, --provider-keys  lets the provider choose keys and pin regions\n"
	"  -o, --stock PATH     a stock libfabric.so.1, for the nodes that ask for it\n"
	"  -M, --mixed 0|1|2    every other node is on that, from the first or the second; or all are\n"
	"  -S, --stack BYTES    the most stack that one libfabric call may take\n"
	"  -t, --patience S     seconds that one wait may take (20); a case may take ten times that\n"
	"  -s, --strict         a skipped case fails (the default when CI is set)\n"
	"  -i, --in-place       does not fork, for a debugger\n"
	"  -v, --verbose        names the cases that pass, too\n"
	"  -l, --list\n";

void register_case(struct test_case test)
{
	CHECK(case_count < MAX_CASES);
	cases[case_count++] = test;
}

bool on_provider(const char *list)
{
	char haystack[200], needle[100];
	snprintf(haystack, sizeof haystack, ",%s,", list);
	snprintf(needle, sizeof needle, ",%s,", provider);
	return strstr(haystack, needle);
}

void skip(const char *reason)
{
	fprintf(stderr, "cannot run here: %s\n", reason);
	_exit(SKIPPED);
}

static void add(struct words *words, const char *word)
{
	CHECK(words->count < MAX_WORDS);
	words->word[words->count++] = word;
}

static bool matches(const struct words *patterns, const char *title)
{
	for (int i = 0; i < patterns->count; i++) {
		char pattern[200];
		snprintf(pattern, sizeof pattern, "*%s*", patterns->word[i]);
		if (!fnmatch(pattern, title, 0))
			return true;
	}
	return false;
}

static void run_here(const struct test_case *test)
{
	test->run();
	node_close_all();
}

/* Returns the wait status. */
static int run_apart(const struct test_case *test)
{
	pid_t child = OK(fork());
	if (!child) {
		setpgid(0, 0);
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		alarm(10 * patience);
		run_here(test);
		exit(0);
	}
	/* The child is reaped last, so that its id still names its group when the rest of that is ended. */
	siginfo_t ended;
	int status;
	OK(waitid(P_PID, child, &ended, WEXITED | WNOWAIT));
	kill(-child, SIGKILL);
	OK(waitpid(child, &status, 0));
	return status;
}

static void run(const struct test_case *test, const char *title)
{
	double start = now();
	int status = in_place ? (run_here(test), 0) : run_apart(test);
	bool lacking = WIFEXITED(status) && WEXITSTATUS(status) == SKIPPED && !strict;
	*(!status ? &passed : lacking ? &skipped : &failed) += 1;
	if (WIFSIGNALED(status))
		printf("%s\n", WTERMSIG(status) == SIGALRM ? "Timed out" : strsignal(WTERMSIG(status)));
	if (status || verbose)
		printf("%-4s %s %s (%.2f s)\n",
		       !status   ? "ok"
		       : lacking ? "SKIP"
				 : "FAIL",
		       test->once ? "-" : provider, title, now() - start);
}

static void run_all(bool first_provider)
{
	for (const struct test_case *test = cases; test < cases + case_count; test++) {
		char title[200];
		const char *file = basename(test->file);
		snprintf(title, sizeof title, "%.*s/%s", (int)strcspn(file, "."), file, test->name);
		if ((wanted.count && !matches(&wanted, title)) || matches(&unwanted, title))
			continue;
		if (listing)
			puts(title);
		else if (test->once ? first_provider : !test->providers || on_provider(test->providers))
			run(test, title);
	}
}

static void parse(int argc, char **argv)
{
	static const struct option options[] = {
		{ "provider", 1, NULL, 'p' }, { "exclude", 1, NULL, 'x' },       { "node", 1, NULL, 'n' },
		{ "memory", 1, NULL, 'm' },   { "provider-keys", 0, NULL, 'k' }, { "patience", 1, NULL, 't' },
		{ "strict", 0, NULL, 's' },   { "in-place", 0, NULL, 'i' },      { "verbose", 0, NULL, 'v' },
		{ "list", 0, NULL, 'l' },     { "help", 0, NULL, 'h' },          { "stock", 1, NULL, 'o' },
		{ "mixed", 1, NULL, 'M' },    { "stack", 1, NULL, 'S' },         { 0 },
	};
	strict = getenv("CI");
	for (int option; (option = getopt_long(argc, argv, "p:x:n:m:o:M:S:kt:sivlh", options, NULL)) != -1;) {
		switch (option) {
		case 'p':
			add(&providers, optarg);
			break;
		case 'x':
			add(&unwanted, optarg);
			break;
		case 'n':
			local_address = strcmp(optarg, "any") ? optarg : NULL;
			break;
		case 'm':
			CHECK(choose_memory(optarg));
			break;
		case 'k':
			default_mr_mode = FI_MR_PROV_KEY | FI_MR_ALLOCATED;
			break;
		case 'o':
			stock_library = optarg;
			break;
		case 'M':
			stock_turn = atoi(optarg);
			break;
		case 'S':
			stack_limit = atoi(optarg);
			break;
		case 't':
			patience = atof(optarg);
			break;
		case 's':
			strict = true;
			break;
		case 'i':
			in_place = true;
			break;
		case 'v':
			verbose = true;
			break;
		case 'l':
			listing = true;
			break;
		default:
			printf(usage, argv[0]);
			exit(option == 'h' ? 0 : 2);
		}
	}
	while (optind < argc)
		add(&wanted, argv[optind++]);
	if (!providers.count)
		add(&providers, "selvedge");
}

int main(int argc, char **argv)
{
	setvbuf(stdout, NULL, _IOLBF, 0);
	parse(argc, argv);
	if (listing) {
		run_all(true);
		return 0;
	}
	Dl_info library;
	CHECK(dladdr(dlsym(RTLD_NEXT, "fi_version"), &library));
	printf("%s on %s, in %s memory\n", basename(argv[0]), library.dli_fname, memory->name);
	for (int i = 0; i < providers.count; i++) {
		provider = providers.word[i];
		run_all(i == 0);
	}
	printf("%s: %d passed, %d failed, %d skipped\n", basename(argv[0]), passed, failed, skipped);
	return failed || !(passed + skipped);
}
