package rdma

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/verbline/verbline/internal/verbs"
)

// A device is an open device and the memory registered with it. Every queue
// pair, registration and listener holds a reference, and the Host closes a
// device that has none.
type device struct {
	host  *Host
	name  string
	raw   verbs.Device
	attr  verbs.DeviceAttr
	probe *queueProbe
	pools [classCount]pool
	proof proofBuffer

	refs       atomic.Int64
	queuePairs atomic.Int64
	gone       atomic.Bool

	mu        sync.Mutex
	watchers  map[uint64]func(error) // Each is called when the queues with its tag fail.
	firstGIDs map[int]firstGID       // It is by port.
}

// openDevice returns a device with one reference. The caller holds h.mu.
func openDevice(h *Host, driver verbs.Driver, name string) (*device, error) {
	raw, err := driver.Open(name)
	if err != nil {
		return nil, err
	}
	attr, err := raw.Attr()
	if err != nil {
		_ = raw.Close()
		return nil, err
	}
	if h.probes[name] == nil {
		h.probes[name] = newQueueProbe()
	}
	d := &device{host: h, name: name, raw: raw, attr: attr, probe: h.probes[name], watchers: map[uint64]func(error){}}
	for class := range d.pools {
		d.pools[class].dev, d.pools[class].class, d.pools[class].growing = d, Class(class), newTurn()
	}
	d.forgetGIDs()
	d.retain()
	go d.watchEvents()
	return d, nil
}

// retain adds a reference. The caller has one already, or holds the Host's lock.
func (d *device) retain() { d.refs.Add(1) }

func (d *device) release() {
	if d.refs.Add(-1) == 0 {
		d.noteUnused()
	}
}

// noteUnused arranges a clean-up, when the device or some of its pinned memory has
// no more users.
func (d *device) noteUnused() {
	if d.gone.Load() {
		// Removing a device blocks until every process has closed it.
		go d.host.tidy(false)
	} else {
		d.host.scheduleTidy()
	}
}

func (d *device) close() {
	_ = d.raw.Close() // It fails only on a removed device, and frees the context even then.
}

// watch arranges for fail to be called, on another goroutine, if the device goes
// away or raises an event with the tag that it returns.
func (d *device) watch(fail func(error)) (uint64, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.gone.Load() {
		return 0, d.removedError()
	}
	tag := d.host.tags.Add(1)
	d.watchers[tag] = fail
	return tag, nil
}

func (d *device) unwatch(tag uint64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.watchers, tag)
}

func (d *device) isWatched() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.watchers) > 0
}

func (d *device) removedError() error {
	return &OpError{Op: "use the device", Device: d.name, Err: ErrDeviceRemoved, Hint: "see the kernel's log"}
}

// remove tells all users of the device to let go of it.
func (d *device) remove() {
	d.mu.Lock()
	already := d.gone.Swap(true)
	watchers := slices.Collect(maps.Values(d.watchers))
	d.mu.Unlock()
	if already {
		return
	}

	d.host.survey.deviceRemoved()
	d.host.mu.Lock()
	if d.host.probes[d.name] == d.probe {
		delete(d.host.probes, d.name) // The name may come back on another device.
	}
	d.host.mu.Unlock()

	for _, fail := range watchers {
		fail(d.removedError())
	}
	d.noteUnused()
}

var fatalEvents = map[verbs.EventType]string{
	verbs.EventCQError:        "the completion queue overran or failed",
	verbs.EventQPFatal:        "the queue pair failed",
	verbs.EventQPRequestError: "the peer sent an invalid request",
	verbs.EventQPAccessError:  "the peer reached for memory that is not open to it",
}

func (d *device) watchEvents() {
	for {
		event, err := d.raw.NextEvent()
		if err == verbs.ErrClosed { //nolint:errorlint // Never wrapped.
			return
		}
		if err != nil || event.Type == verbs.EventDeviceFatal {
			d.remove()
			return
		}
		if event.Type.ChangesPort() {
			d.forgetGIDs()
			d.host.survey.portChanged()
		}
		if meaning, fatal := fatalEvents[event.Type]; fatal {
			d.mu.Lock()
			fail := d.watchers[event.Tag]
			d.mu.Unlock()
			if fail != nil {
				fail(&OpError{Op: "transfer", Device: d.name, Hint: "see the kernel's log, and the peer's",
					Err: fmt.Errorf("event %d: %s", event.Type, meaning)})
			}
		}
	}
}
