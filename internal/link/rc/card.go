package rc

import (
	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/rdma"
)

var hooks = card.Installed[rdma.Host, rdma.QueuePair, rdma.Buffer, rdma.Memory, rdma.Pin, rdma.Target]()

// Examine says what links get on one of host's devices, what an idle one costs in
// locked memory, and how many the budget holds.
func Examine(host *rdma.Host, device string) (card.Report, error) { return hooks.Examine(host, device) }

// reportFaults tells the connection what this link does without from the start.
func (l *Link) reportFaults() {
	for _, fault := range hooks.Faults(l.qp) {
		l.degraded(fault.Feature, fault.Err)
	}
}

// degraded reports that the link carries on without a feature.
func (l *Link) degraded(feature card.Feature, err error) {
	if l.conn.Degraded != nil {
		l.conn.Degraded(feature, err)
	}
}
