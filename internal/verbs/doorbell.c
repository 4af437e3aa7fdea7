//go:build linux && cgo

// The providers of soft-RoCE and soft-iWARP tell the kernel of new sends with write(2),
// which it refuses once the process has changed its user or groups. It takes the same
// command by ioctl(2), as libibverbs sends all the others. So that is how a refused
// doorbell is rung again.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <sys/ioctl.h>

#include "shim.h"

// These follow the kernel's rdma_user_ioctl_cmds.h, ib_user_ioctl_cmds.h and ib_user_verbs.h.
enum { DRIVER_RXE = 14, DRIVER_SIW = 18 };
enum { ATTR_CORE_IN, ATTR_CORE_OUT, ATTR_WRITE_CMD };
enum { ATTR_MANDATORY = 1, CMD_POST_SEND = 28 };

struct invoke_write {
	struct ioctl_header {
		uint16_t length, object, method, attrs;
		uint64_t reserved1;
		uint32_t driver, reserved2;
	} header;
	struct {
		uint16_t id, len, flags, reserved;
		uint64_t data;
	} attrs[3];
};

struct post_send_command {
	uint64_t response;
	uint32_t qp, requests, scatter_entries, request_size;
};

static int ring(struct ibv_qp *qp, uint32_t driver)
{
	uint32_t response;
	struct post_send_command command = {
		.response = (uintptr_t)&response,
		.qp = qp->handle,
		.request_size = sizeof(struct ibv_send_wr),
	};
	struct invoke_write call = {
		.header = {.length = sizeof call, .attrs = 3, .driver = driver},
		.attrs = {
			{ATTR_WRITE_CMD, sizeof(uint64_t), ATTR_MANDATORY, 0, CMD_POST_SEND},
			{ATTR_CORE_IN, sizeof command, ATTR_MANDATORY, 0, (uintptr_t)&command},
			{ATTR_CORE_OUT, sizeof response, ATTR_MANDATORY, 0, (uintptr_t)&response},
		},
	};
	return ioctl(qp->context->cmd_fd, _IOWR(0x1b, 1, struct ioctl_header), &call) ? errno : 0;
}

typedef int (*post_send_fn)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);

static _Atomic post_send_fn rxe_post_send, siw_post_send;

static inline int post(post_send_fn provider, uint32_t driver, struct ibv_qp *qp,
		       struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	*bad = NULL;
	int result = provider(qp, wr, bad);
	if (!result || vl_error(result) != EACCES)
		return result;
	result = ring(qp, driver);
	return !result && *bad ? EINVAL : result; // The refusal hid why a request was not queued.
}

static int post_on_rxe(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	return post(rxe_post_send, DRIVER_RXE, qp, wr, bad);
}

static int post_on_siw(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	return post(siw_post_send, DRIVER_SIW, qp, wr, bad);
}

void vl_guard_doorbell(struct ibv_context *context)
{
	post_send_fn *slot = &context->ops.post_send;
	Dl_info provider;

	if (!dladdr(*slot, &provider) || !provider.dli_fname)
		return;
	if (strstr(provider.dli_fname, "librxe-rdmav")) {
		rxe_post_send = *slot;
		*slot = post_on_rxe;
	} else if (strstr(provider.dli_fname, "libsiw-rdmav")) {
		siw_post_send = *slot;
		*slot = post_on_siw;
	}
}
