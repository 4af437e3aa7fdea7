//go:build linux && cgo

// The kernel takes commands on an rdma_cm file only from a thread that has the very
// credentials that opened it, and compares them by address. Threads share them at
// first, but setuid(2) and its kin leave each thread a copy of its own. A new thread
// shares its creator's, so a crew is a set of threads that all descend from one.
//
// They are ordinary threads of the C library, so a later change of user reaches them
// too. A crew has at most one thread more than it has had calls at once.

#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shim.h"

struct job {
	struct vl_cm_call *call;
	struct job *next;
	pthread_cond_t ended;
	bool done;
	int error;
};

struct vl_crew {
	pthread_mutex_t lock;
	pthread_cond_t wanted;
	struct job *jobs;
	int threads, idle;
	bool dismissed;
};

static int dispatch(struct vl_cm_call *c)
{
	switch (c->op) {
	case VL_OPEN_CHANNEL:
		c->channel = rdma_create_event_channel();
		return c->channel ? 0 : -1;
	case VL_CHECK_ACCESS: // The kernel checks the caller first, and then refuses the length.
		return write(c->channel->fd, "", 0) < 0 && errno == EACCES ? -1 : 0;
	case VL_NEXT_EVENT:
		return vl_next_cm_event(c->channel, c->data);
	case VL_CREATE_ID:
		return rdma_create_id(c->channel, &c->id, 0, RDMA_PS_TCP);
	case VL_MIGRATE_ID:
		return rdma_migrate_id(c->id, c->channel);
	case VL_DESTROY_ID:
		return rdma_destroy_id(c->id);
	case VL_SET_TOS:
		return rdma_set_option(c->id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){c->number}, 1);
	case VL_BIND:
		return rdma_bind_addr(c->id, c->data);
	case VL_LISTEN:
		return rdma_listen(c->id, c->number);
	case VL_RESOLVE_ADDR:
		return rdma_resolve_addr(c->id, c->source, c->data, c->number);
	case VL_RESOLVE_ROUTE:
		return rdma_resolve_route(c->id, c->number);
	case VL_QP_ATTR:
		return rdma_init_qp_attr(c->id, c->data, &c->number);
	case VL_CONNECT:
		return rdma_connect(c->id, c->data);
	case VL_ACCEPT:
		return rdma_accept(c->id, c->data);
	case VL_REJECT:
		return rdma_reject(c->id, NULL, 0);
	case VL_ESTABLISH:
		return rdma_establish(c->id);
	case VL_DISCONNECT:
		return rdma_disconnect(c->id);
	}
	return ENOSYS;
}

// start makes a thread with the caller's credentials. On a thread that is not Go's, SIGPIPE
// would end the process, so every signal that can be blocked is. SIGURG is left to interrupt a call.
static int start(pthread_t *thread, void *(*work)(void *), void *arg)
{
	sigset_t blocked, before;

	sigfillset(&blocked);
	sigdelset(&blocked, SIGURG);
	pthread_sigmask(SIG_SETMASK, &blocked, &before);
	int error = pthread_create(thread, NULL, work, arg);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return error;
}

static int run_here(struct vl_cm_call *call)
{
	errno = 0;
	return vl_error(dispatch(call));
}

static void *run_alone(void *arg)
{
	struct job *job = arg;

	__atomic_store_n(job->call->thread, (int32_t)syscall(SYS_gettid), __ATOMIC_SEQ_CST);
	job->error = run_here(job->call);
	return NULL;
}

// A call that a signal would interrupt gets a thread of its own, since the scheduler and the
// profiler signal Go's.
static int run(struct vl_cm_call *call)
{
	if (!call->thread)
		return run_here(call);

	pthread_t thread;
	struct job job = {.call = call};
	if (start(&thread, run_alone, &job))
		return ENOMEM;
	pthread_join(thread, NULL);
	return job.error;
}

static void *serve(void *crew);

// hire adds a thread to the crew. The caller holds the lock.
static int hire(struct vl_crew *crew)
{
	pthread_t thread;

	int error = start(&thread, serve, crew);
	if (!error) {
		pthread_detach(thread);
		crew->threads++;
		crew->idle++;
	}
	return error;
}

static void *serve(void *arg)
{
	struct vl_crew *crew = arg;

	pthread_mutex_lock(&crew->lock);
	while (!crew->dismissed) {
		struct job *job = crew->jobs;
		if (!job) {
			pthread_cond_wait(&crew->wanted, &crew->lock);
			continue;
		}
		crew->jobs = job->next;
		if (--crew->idle == 0)
			hire(crew); // If that fails, the next call waits for this one.
		pthread_mutex_unlock(&crew->lock);
		job->error = run(job->call);
		pthread_mutex_lock(&crew->lock);
		crew->idle++;
		job->done = true;
		pthread_cond_signal(&job->ended);
	}
	bool last = --crew->threads == 0;
	pthread_mutex_unlock(&crew->lock);
	if (last)
		free(crew);
	return NULL;
}

struct vl_crew *vl_new_crew(void)
{
	struct vl_crew *crew = calloc(1, sizeof *crew);
	if (!crew)
		return NULL;
	pthread_mutex_init(&crew->lock, NULL);
	pthread_cond_init(&crew->wanted, NULL);
	pthread_mutex_lock(&crew->lock);
	int error = hire(crew);
	pthread_mutex_unlock(&crew->lock);
	if (error) {
		free(crew);
		return NULL;
	}
	return crew;
}

void vl_dismiss_crew(struct vl_crew *crew)
{
	pthread_mutex_lock(&crew->lock);
	crew->dismissed = true;
	pthread_cond_broadcast(&crew->wanted);
	pthread_mutex_unlock(&crew->lock);
}

int vl_call_cm(struct vl_crew *crew, struct vl_cm_call *call)
{
	if (!crew)
		return run(call);

	struct job job = {.call = call, .ended = PTHREAD_COND_INITIALIZER};
	pthread_mutex_lock(&crew->lock);
	struct job **last = &crew->jobs;
	while (*last)
		last = &(*last)->next;
	*last = &job;
	pthread_cond_signal(&crew->wanted);
	while (!job.done)
		pthread_cond_wait(&job.ended, &crew->lock);
	pthread_mutex_unlock(&crew->lock);
	pthread_cond_destroy(&job.ended);
	return job.error;
}
