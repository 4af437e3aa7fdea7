// Go calls these. The libraries' own functions keep their names, and forward to
// the symbols that vl_load_* found. The vl_ functions are for what Go cannot do,
// or not in one crossing.
#pragma once

#include <errno.h>
#include <stdbool.h>

#include "abi_cm.h"

#define ALL_SYMBOLS(X) VERBS_SYMBOLS(X) OPTIONAL_VERBS_SYMBOLS(X) CM_SYMBOLS(X)

#define X(version, result, name, params, args) result(*name) params;
struct vl_symbols {
	ALL_SYMBOLS(X)
};
#undef X

extern struct vl_symbols vl_symbols;

#define X(version, result, name, params, args) \
	static inline result name params { return vl_symbols.name args; }
ALL_SYMBOLS(X)
#undef X

// load.c. On failure these change nothing, and leave the reason in detail.
bool vl_load_verbs(const char *library, char *detail, size_t size);
bool vl_load_cm(const char *library, char *detail, size_t size);
bool vl_load_provider(const char *library, char *detail, size_t size);

// vl_is_static reports whether the program was linked statically.
bool vl_is_static(void);

// vl_verbs_path is the file that libibverbs was loaded from.
const char *vl_verbs_path(void);

// scan.c. The calls that scan for devices.
struct ibv_device **vl_get_device_list(int *n);
struct rdma_event_channel *vl_create_event_channel(void);
void vl_rescan(void);

// Unless it says otherwise, a vl_ function that returns int gives 0, a positive
// error number, or VL_NO_ERRNO.
enum { VL_NO_ERRNO = 1 << 16 };

// vl_error reads the result of a call made with errno cleared. A failure may be
// the number, the number negated, or -1 with the number in errno.
static inline int vl_error(int result)
{
	if (result == -1)
		return errno ? errno : VL_NO_ERRNO;
	return result < 0 ? -result : result;
}

// queue.c. These run for every message, so they take handles as integers and
// point only at memory without pointers, which cgo then need not check.

// The layouts of Go's Recv, Send and Completion.
struct vl_recv {
	uint64_t id, addr;
	uint32_t len, lkey;
};

struct vl_send {
	uint64_t id, addr, remote_addr;
	uint32_t len, lkey, rkey;
	uint16_t op, flags;
};

struct vl_completion {
	uint64_t id;
	uint32_t status, vendor, len, pad;
};

struct vl_waiter {
	uintptr_t cq;
	uint32_t unacked; // This many events have been taken and not yet acknowledged.
	bool armed;	  // The event that was last asked for has not been taken.
	bool rearms;	  // The provider is qedr's; see vl_poll_and_disarm.
};

int vl_post(uintptr_t qp, const struct vl_recv *recvs, size_t nrecvs, const struct vl_send *sends,
	    size_t nsends, const uint8_t *inline_data, size_t ninline);

// These return a count, or an error negated. After 0 from vl_poll_or_arm, the
// next completion signals the channel's descriptor anew.
int vl_poll(uintptr_t cq, struct vl_completion *out, size_t n);
int vl_poll_and_disarm(struct vl_waiter *w, struct vl_completion *out, size_t n);
int vl_poll_or_arm(struct vl_waiter *w, struct vl_completion *out, size_t n);

// window.c
struct ibv_mw *vl_alloc_mw(struct ibv_context *context, struct ibv_pd *pd);
int vl_dealloc_mw(struct ibv_mw *mw);
int vl_bind_mw(struct ibv_qp *qp, uint64_t id, struct ibv_mw *mw, struct ibv_mr *mr, uint64_t addr, uint64_t len,
	       unsigned access);

// event.c. An event is copied and acknowledged in one call, because destroying
// its subject waits for that.
struct vl_async_event {
	uint64_t tag;
	uint32_t type;
};

struct vl_cm_event {
	uint64_t tag;
	struct rdma_cm_id *new_id;
	uint32_t type;
	int status;
	struct rdma_conn_param param; // Its private data is in data.
	uint8_t data[UINT8_MAX];
};

int vl_next_async_event(struct ibv_context *context, struct vl_async_event *out);
int vl_next_cm_event(struct rdma_event_channel *channel, struct vl_cm_event *out);

// doorbell.c. It keeps a new context's sends working after a change of credentials.
void vl_guard_doorbell(struct ibv_context *context);

// crew.c. Every command on an rdma_cm file goes through vl_call_cm.
enum vl_cm_op {
	VL_OPEN_CHANNEL, // It sets channel.
	VL_CHECK_ACCESS,
	VL_NEXT_EVENT, // data is a vl_cm_event.
	VL_CREATE_ID,  // It sets id.
	VL_MIGRATE_ID,
	VL_DESTROY_ID,
	VL_SET_TOS,	  // number is the class.
	VL_BIND,	  // data is the address.
	VL_LISTEN,	  // number is the backlog.
	VL_RESOLVE_ADDR,  // data is the destination, and number the timeout.
	VL_RESOLVE_ROUTE, // number is the timeout.
	VL_QP_ATTR,	  // data is an ibv_qp_attr. It sets number to the mask.
	VL_CONNECT,	  // data is an rdma_conn_param.
	VL_ACCEPT,	  // data is an rdma_conn_param.
	VL_REJECT,
	VL_ESTABLISH,
	VL_DISCONNECT,
};

struct vl_cm_call {
	enum vl_cm_op op;
	int number;
	struct rdma_event_channel *channel;
	struct rdma_cm_id *id;
	void *data, *source;
	int32_t *thread; // If it is not null, the call gets a thread of its own, whose id is put here.
};

// A new crew has the caller's credentials. It may be dismissed only between calls.
struct vl_crew *vl_new_crew(void);
void vl_dismiss_crew(struct vl_crew *crew);

// With a null crew, the calling thread makes the call.
int vl_call_cm(struct vl_crew *crew, struct vl_cm_call *call);
