//go:build linux && cgo

package verbs

import (
	"maps"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var goConstants = map[string]int{
	"IBV_PORT_DOWN":                  int(PortDown),
	"IBV_PORT_INIT":                  int(PortInit),
	"IBV_PORT_ARMED":                 int(PortArmed),
	"IBV_PORT_ACTIVE":                int(PortActive),
	"IBV_GID_TYPE_IB":                int(GIDInfiniBand),
	"IBV_GID_TYPE_ROCE_V1":           int(GIDRoCEv1),
	"IBV_GID_TYPE_ROCE_V2":           int(GIDRoCEv2),
	"IBV_ACCESS_LOCAL_WRITE":         int(LocalWrite),
	"IBV_ACCESS_REMOTE_WRITE":        int(RemoteWrite),
	"IBV_ACCESS_REMOTE_READ":         int(RemoteRead),
	"IBV_ACCESS_MW_BIND":             int(WindowBind),
	"IBV_ACCESS_RELAXED_ORDERING":    int(RelaxedOrdering),
	"IBV_EVENT_CQ_ERR":               int(EventCQError),
	"IBV_EVENT_QP_FATAL":             int(EventQPFatal),
	"IBV_EVENT_QP_REQ_ERR":           int(EventQPRequestError),
	"IBV_EVENT_QP_ACCESS_ERR":        int(EventQPAccessError),
	"IBV_EVENT_COMM_EST":             int(EventCommEstablished),
	"IBV_EVENT_DEVICE_FATAL":         int(EventDeviceFatal),
	"IBV_EVENT_PORT_ACTIVE":          int(EventPortActive),
	"IBV_EVENT_PORT_ERR":             int(EventPortError),
	"IBV_EVENT_LID_CHANGE":           int(EventLIDChange),
	"IBV_EVENT_PKEY_CHANGE":          int(EventPKeyChange),
	"IBV_EVENT_GID_CHANGE":           int(EventGIDChange),
	"IBV_WC_SUCCESS":                 int(Success),
	"IBV_WC_LOC_LEN_ERR":             int(LocalLengthError),
	"IBV_WC_LOC_QP_OP_ERR":           int(LocalOperationError),
	"IBV_WC_LOC_PROT_ERR":            int(LocalProtectionError),
	"IBV_WC_WR_FLUSH_ERR":            int(Flushed),
	"IBV_WC_MW_BIND_ERR":             int(WindowBindError),
	"IBV_WC_BAD_RESP_ERR":            int(BadResponse),
	"IBV_WC_LOC_ACCESS_ERR":          int(LocalAccessError),
	"IBV_WC_REM_INV_REQ_ERR":         int(RemoteInvalidRequest),
	"IBV_WC_REM_ACCESS_ERR":          int(RemoteAccessError),
	"IBV_WC_REM_OP_ERR":              int(RemoteOperationError),
	"IBV_WC_RETRY_EXC_ERR":           int(RetryExceeded),
	"IBV_WC_RNR_RETRY_EXC_ERR":       int(RNRRetryExceeded),
	"IBV_WC_FATAL_ERR":               int(FatalError),
	"IBV_WC_RESP_TIMEOUT_ERR":        int(ResponseTimeout),
	"IBV_WC_GENERAL_ERR":             int(GeneralError),
	"IBV_WR_RDMA_WRITE":              int(OpWrite),
	"IBV_WR_SEND":                    int(OpSend),
	"IBV_WR_RDMA_READ":               int(OpRead),
	"IBV_SEND_SIGNALED":              int(Signalled),
	"IBV_SEND_INLINE":                int(Inline),
	"IBV_QPS_RESET":                  int(StateReset),
	"IBV_QPS_INIT":                   int(StateInit),
	"IBV_QPS_RTR":                    int(StateRTR),
	"IBV_QPS_RTS":                    int(StateRTS),
	"IBV_QPS_ERR":                    int(StateError),
	"IBV_QP_STATE":                   int(MaskState),
	"IBV_QP_ACCESS_FLAGS":            int(MaskAccess),
	"IBV_QP_PKEY_INDEX":              int(MaskPKeyIndex),
	"IBV_QP_PORT":                    int(MaskPort),
	"IBV_QP_AV":                      int(MaskPath),
	"IBV_QP_PATH_MTU":                int(MaskMTU),
	"IBV_QP_TIMEOUT":                 int(MaskTimeout),
	"IBV_QP_RETRY_CNT":               int(MaskRetryCount),
	"IBV_QP_RNR_RETRY":               int(MaskRNRRetry),
	"IBV_QP_RQ_PSN":                  int(MaskRecvPSN),
	"IBV_QP_MAX_QP_RD_ATOMIC":        int(MaskMaxReadsOut),
	"IBV_QP_MIN_RNR_TIMER":           int(MaskMinRNRTimer),
	"IBV_QP_SQ_PSN":                  int(MaskSendPSN),
	"IBV_QP_MAX_DEST_RD_ATOMIC":      int(MaskMaxReadsIn),
	"IBV_QP_DEST_QPN":                int(MaskDestQP),
	"RDMA_CM_EVENT_ADDR_RESOLVED":    int(CMAddrResolved),
	"RDMA_CM_EVENT_ADDR_ERROR":       int(CMAddrError),
	"RDMA_CM_EVENT_ROUTE_RESOLVED":   int(CMRouteResolved),
	"RDMA_CM_EVENT_ROUTE_ERROR":      int(CMRouteError),
	"RDMA_CM_EVENT_CONNECT_REQUEST":  int(CMConnectRequest),
	"RDMA_CM_EVENT_CONNECT_RESPONSE": int(CMConnectResponse),
	"RDMA_CM_EVENT_CONNECT_ERROR":    int(CMConnectError),
	"RDMA_CM_EVENT_UNREACHABLE":      int(CMUnreachable),
	"RDMA_CM_EVENT_REJECTED":         int(CMRejected),
	"RDMA_CM_EVENT_ESTABLISHED":      int(CMEstablished),
	"RDMA_CM_EVENT_DISCONNECTED":     int(CMDisconnected),
	"RDMA_CM_EVENT_DEVICE_REMOVAL":   int(CMDeviceRemoval),
	"RDMA_CM_EVENT_ADDR_CHANGE":      int(CMAddrChange),
	"RDMA_CM_EVENT_TIMEWAIT_EXIT":    int(CMTimewaitExit),
}

func TestABIOfGoConstants(t *testing.T) {
	needHeaders(t)
	assert.Equal(t, evaluate(t, systemHeaders, slices.Collect(maps.Keys(goConstants))), goConstants)

	declared, typed := 0, regexp.MustCompile(`(?m)^\t[A-Z]\w+ +[A-Z]\w+ = `)
	for _, name := range []string{"cm.go", "driver.go", "queue.go"} {
		source, err := os.ReadFile(name)
		require.NoError(t, err)
		declared += len(typed.FindAll(source, -1))
	}
	assert.Len(t, goConstants, declared, "a constant is missing from the table")
}

func TestABIOfKernelStructures(t *testing.T) {
	needHeaders(t)
	var sa sockaddr
	want := map[string]int{
		"sizeof(struct siw_cqe)":                         siwCQESize,
		"sizeof(struct sockaddr_in6)":                    int(unsafe.Sizeof(sa)),
		offsetOf("struct sockaddr_in", "sin_port"):       int(unsafe.Offsetof(sa.port)),
		offsetOf("struct sockaddr_in", "sin_addr"):       int(unsafe.Offsetof(sa.ip4)),
		offsetOf("struct sockaddr_in6", "sin6_port"):     int(unsafe.Offsetof(sa.port)),
		offsetOf("struct sockaddr_in6", "sin6_addr"):     int(unsafe.Offsetof(sa.ip6)),
		offsetOf("struct sockaddr_in6", "sin6_scope_id"): int(unsafe.Offsetof(sa.scope)),
	}
	assert.Equal(t, evaluate(t, systemHeaders+"#include <rdma/siw-abi.h>", slices.Collect(maps.Keys(want))), want)
}

func TestABIOfRequestsSharedWithTheShim(t *testing.T) {
	needHeaders(t)
	want := map[string]int{}
	for _, typ := range []reflect.Type{reflect.TypeFor[Recv](), reflect.TypeFor[Send](), reflect.TypeFor[Completion]()} {
		name := "struct vl_" + strings.ToLower(typ.Name())
		want["sizeof("+name+")"] = int(typ.Size())
		for _, field := range reflect.VisibleFields(typ) {
			member := strings.ToLower(strings.NewReplacer("Remote", "remote_", "_", "pad").Replace(field.Name))
			want[offsetOf(name, member)], want[sizeOf(name, member)] = int(field.Offset), int(field.Type.Size())
		}
	}
	assert.Equal(t, evaluate(t, `#include "shim.h"`, slices.Collect(maps.Keys(want))), want)
}
