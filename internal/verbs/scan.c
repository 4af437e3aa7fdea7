//go:build linux && cgo

// Scans for devices all run on one thread of their own, for two reasons.
//
// A scan allocates a structure for each new device, and older librdmacm sorts
// those by the low 32 bits of their distance. If they come from the heaps of
// different threads, it can drop devices that are still there, and then
// deadlock on its own mutex.
//
// While it scans, libibverbs also warns on stderr of a small locked-memory limit
// and of providers that it cannot load, and no setting stops it. So for the
// length of a scan C's stderr variable names a stream that drops the scanning
// thread's output and passes on any other's. Descriptor 2 is not touched.

#define _GNU_SOURCE
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>

#include "shim.h"

#ifdef __GLIBC__

static FILE *filter; // It is never closed, as another thread may still hold it.
static FILE *_Atomic original;
static __thread bool scanning;

static ssize_t write_filtered(void *cookie, const char *text, size_t n)
{
	(void)cookie;
	return scanning ? n : fwrite(text, 1, n, original);
}

static void hush(void)
{
	if (!filter) {
		filter = fopencookie(NULL, "w", (cookie_io_functions_t){.write = write_filtered});
		if (filter)
			setbuf(filter, NULL);
	}
	if (filter && stderr != filter) {
		original = stderr;
		stderr = filter;
	}
	scanning = true;
}

static void unhush(void)
{
	scanning = false;
	if (stderr == filter)
		stderr = original;
}

#else // Only glibc lets stderr be assigned.

static void hush(void) {}
static void unhush(void) {}

#endif

struct job {
	void *(*call)(int *count);
	void *result;
	int count, error;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // It is held for a whole job.
static struct job *current;
static sem_t asked, answered;
static bool started;

static void await(sem_t *event)
{
	while (sem_wait(event) && errno == EINTR) {
	}
}

static void run(struct job *job)
{
	hush();
	errno = 0;
	job->result = job->call(&job->count);
	job->error = errno;
	unhush();
}

static void *serve(void *unused)
{
	for (;;) {
		await(&asked);
		run(current);
		sem_post(&answered);
	}
	return unused;
}

static bool start(void)
{
	pthread_t thread;
	sigset_t all, before;

	sem_init(&asked, 0, 0);
	sem_init(&answered, 0, 0);
	sigfillset(&all); // The process's signals are for Go's threads.
	pthread_sigmask(SIG_SETMASK, &all, &before);
	int failed = pthread_create(&thread, NULL, serve, NULL);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return !failed;
}

static struct job scan(void *(*call)(int *count))
{
	struct job job = {.call = call};

	pthread_mutex_lock(&lock);
	if (started || (started = start())) {
		current = &job;
		sem_post(&asked);
		await(&answered);
	} else {
		run(&job);
	}
	pthread_mutex_unlock(&lock);
	errno = job.error;
	return job;
}

static void *list_devices(int *count)
{
	return ibv_get_device_list(count);
}

static void *create_channel(int *count)
{
	(void)count;
	return rdma_create_event_channel();
}

static void *rescan(int *count)
{
	struct ibv_context **list = rdma_get_devices(count);
	if (list)
		rdma_free_devices(list);
	return NULL;
}

struct ibv_device **vl_get_device_list(int *n)
{
	struct job job = scan(list_devices);
	*n = job.count;
	return job.result;
}

struct rdma_event_channel *vl_create_event_channel(void)
{
	return scan(create_channel).result;
}

void vl_rescan(void)
{
	scan(rescan);
}
