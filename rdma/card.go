package rdma

import (
	"slices"
	"sync"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/pages"
)

func (h *Host) examine(device string) (card.Report, error) {
	dev, err := h.acquire(device)
	if err != nil {
		return card.Report{}, err
	}
	defer dev.release()
	_, _, _ = dev.probeQueues() // It runs the trials, and its error comes again.
	shape, err := dev.shape()
	if err != nil {
		return card.Report{}, err
	}
	_, budget := h.Pinned()
	return card.Report{
		SendDepth: shape.granted.SendDepth, Inline: dev.usableInline(shape.granted.Inline),
		Windows: dev.hasWindows(), Faults: dev.probe.faults.all(),
		RingBytes: shape.ringBytes, IdleBytes: shape.ringBytes + FloorSize,
		Budget: budget, Connections: idleConnections(budget, shape.ringBytes),
	}, nil
}

// idleConnections is how many fit in budget. The last needs room for its proof, and
// floors come in whole pages.
func idleConnections(budget, ringBytes int64) int64 {
	page := int64(pages.Size)
	budget -= max(proofSize, page)
	n := max(budget, 0) / (ringBytes + FloorSize)
	if n > 0 && n*ringBytes+(n*FloorSize+page-1)/page*page > budget {
		n--
	}
	return n
}

// faults are the features that have failed on a device. They are not tried again.
type faults struct {
	mu   sync.Mutex
	list []card.Fault // It is only appended to, so callers may keep it.
}

func (f *faults) add(feature card.Feature, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !hasFault(f.list, feature) {
		f.list = append(f.list, card.Fault{Feature: feature, Err: err})
	}
}

func (f *faults) all() []card.Fault {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clip(f.list)
}

func hasFault(list []card.Fault, feature card.Feature) bool {
	return slices.ContainsFunc(list, func(f card.Fault) bool { return f.Feature == feature })
}

func (d *device) lacks(feature card.Feature) bool { return hasFault(d.probe.faults.all(), feature) }

func (d *device) hasWindows() bool { return d.attr.Type2Windows && !d.lacks(card.Windows) }

func (d *device) usableInline(granted int) int {
	if d.lacks(card.Inline) {
		return 0
	}
	return granted
}

// fallbacks say what is done in place of each feature.
var fallbacks = map[card.Feature]string{
	card.Windows:         "plain keys are used instead, which are not tied to one connection",
	card.Inline:          "short frames are sent from registered memory instead",
	card.RelaxedOrdering: "memory is registered without it; a newer rdma-core and kernel may have it",
}

// giveUp stops the use of a feature on the device, because op failed.
func (d *device) giveUp(feature card.Feature, op string, err error) {
	d.probe.faults.add(feature, &OpError{Op: op, Device: d.name, Err: err, Hint: fallbacks[feature]})
}
