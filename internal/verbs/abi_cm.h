// The part of librdmacm's ABI that verbline uses, in the manner of abi_verbs.h.
#pragma once

#include <sys/socket.h>

#include "abi_verbs.h"

enum {
	RDMA_PS_TCP = 0x0106,
	RDMA_OPTION_ID = 0,
	RDMA_OPTION_ID_TOS = 0,
	RDMA_CM_EVENT_CONNECT_REQUEST = 4,
};

struct rdma_event_channel {
	int fd;
};

struct rdma_addr {
	struct sockaddr_storage src_storage;
	struct sockaddr_storage skip_dst;
	union ibv_gid skip_gids[2];
	uint16_t skip_pkey;
};

struct rdma_route {
	struct rdma_addr addr;
	void *skip_paths;
	int skip_num_paths;
};

struct rdma_cm_id {
	struct ibv_context *verbs;
	struct rdma_event_channel *channel;
	uintptr_t context;
	void *skip_qp;
	struct rdma_route route;
	uint32_t skip_ps;
	uint8_t port_num;
	PREFIX;
};

struct rdma_conn_param {
	const void *private_data;
	uint8_t private_data_len;
	uint8_t responder_resources;
	uint8_t initiator_depth;
	uint8_t flow_control;
	uint8_t retry_count;
	uint8_t rnr_retry_count;
	uint8_t skip_srq;
	uint32_t qp_num;
};

struct rdma_cm_event {
	struct rdma_cm_id *id;
	struct rdma_cm_id *listen_id;
	uint32_t event;
	int status;
	union {
		struct rdma_conn_param conn;
		struct {
			void *skip_data;
			uint8_t skip_len;
			struct ibv_ah_attr skip_path;
			uint32_t skip_keys[2];
		} skip_ud;
	} param;
};

#define CM_SYMBOLS(X) \
	X("RDMACM_1.0", struct rdma_event_channel *, rdma_create_event_channel, (void), ()) \
	X("RDMACM_1.0", void, rdma_destroy_event_channel, (struct rdma_event_channel *ch), (ch)) \
	X("RDMACM_1.0", int, rdma_get_cm_event, (struct rdma_event_channel *ch, struct rdma_cm_event **e), (ch, e)) \
	X("RDMACM_1.0", int, rdma_ack_cm_event, (struct rdma_cm_event *e), (e)) \
	X("RDMACM_1.0", struct ibv_context **, rdma_get_devices, (int *n), (n)) \
	X("RDMACM_1.0", void, rdma_free_devices, (struct ibv_context **l), (l)) \
	X("RDMACM_1.0", int, rdma_create_id, (struct rdma_event_channel *ch, struct rdma_cm_id **id, uintptr_t tag, uint32_t ps), (ch, id, tag, ps)) \
	X("RDMACM_1.0", int, rdma_destroy_id, (struct rdma_cm_id *id), (id)) \
	X("RDMACM_1.0", int, rdma_migrate_id, (struct rdma_cm_id *id, struct rdma_event_channel *ch), (id, ch)) \
	X("RDMACM_1.0", int, rdma_set_option, (struct rdma_cm_id *id, int level, int name, void *value, size_t n), (id, level, name, value, n)) \
	X("RDMACM_1.0", int, rdma_bind_addr, (struct rdma_cm_id *id, struct sockaddr *a), (id, a)) \
	X("RDMACM_1.0", int, rdma_listen, (struct rdma_cm_id *id, int backlog), (id, backlog)) \
	X("RDMACM_1.0", int, rdma_resolve_addr, (struct rdma_cm_id *id, struct sockaddr *src, struct sockaddr *dst, int ms), (id, src, dst, ms)) \
	X("RDMACM_1.0", int, rdma_resolve_route, (struct rdma_cm_id *id, int ms), (id, ms)) \
	X("RDMACM_1.2", int, rdma_init_qp_attr, (struct rdma_cm_id *id, struct ibv_qp_attr *a, int *mask), (id, a, mask)) \
	X("RDMACM_1.0", int, rdma_connect, (struct rdma_cm_id *id, struct rdma_conn_param *p), (id, p)) \
	X("RDMACM_1.0", int, rdma_accept, (struct rdma_cm_id *id, struct rdma_conn_param *p), (id, p)) \
	X("RDMACM_1.0", int, rdma_reject, (struct rdma_cm_id *id, const void *data, uint8_t n), (id, data, n)) \
	X("RDMACM_1.2", int, rdma_establish, (struct rdma_cm_id *id), (id)) \
	X("RDMACM_1.0", int, rdma_disconnect, (struct rdma_cm_id *id), (id))
