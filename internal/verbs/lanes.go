//go:build linux && cgo

package verbs

import "sync"

// A goroutine that is inside C holds a thread, and Go starts another for the rest. So
// every slow call goes through a lane, where the surplus callers wait without one.
// Each kind of call has its own lane, so that none waits behind a slower kind. Posting,
// polling and reading events do not block, and use no lane.
var (
	setUpLane    = newLane() // It opens, creates, modifies and queries.
	teardownLane = newLane() // Destroying a queue pair can wait for the network.
	cmLane       = newLane()
	routeLane    = newLane() // Resolving a route can wait for the daemon ibacm.
	hangUpLane   = newLane() // It disconnects and destroys ids.
	memoryLane   = newLane()
	bulkLane     = newLane() // It takes the registrations above MaxQuickBytes.
	hostLane     = newLane() // It reads the kernel's tables and files.
)

const (
	// One slow call leaves room for others on its device, and one stuck device leaves
	// room for the other devices.
	callsPerDevice = 2
	callsPerLane   = 2 * callsPerDevice
)

// A lane bounds the calls of one kind that run at once in the whole process.
type lane struct {
	all chan struct{}

	mu      sync.Mutex
	devices map[string]chan struct{}
}

func newLane() *lane {
	return &lane{all: make(chan struct{}, callsPerLane), devices: map[string]chan struct{}{}}
}

// A pass is a place in a lane.
type pass struct{ device, all chan struct{} }

// enter waits for a place, first come first served. device is "" for a call that
// concerns none. The caller must leave before it enters the same lane again.
func (l *lane) enter(device string) pass {
	l.mu.Lock()
	places := l.devices[device]
	if places == nil {
		places = make(chan struct{}, callsPerDevice)
		l.devices[device] = places
	}
	l.mu.Unlock()
	places <- struct{}{}
	l.all <- struct{}{}
	return pass{places, l.all}
}

func (p pass) leave() {
	<-p.all
	<-p.device
}

// laneToPin returns the lane for registering or deregistering so many bytes.
func laneToPin(bytes int) *lane {
	if bytes > MaxQuickBytes {
		return bulkLane
	}
	return memoryLane
}
