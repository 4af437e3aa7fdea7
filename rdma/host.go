package rdma

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/verbs"
)

// tidyEvery is how often unused memory is unpinned and unused devices are closed.
// Pinning and opening are too slow to repeat for every short connection.
const tidyEvery = time.Second

// A Host is a machine's RDMA stack, with one budget for pinned memory. It is
// safe for concurrent use, and holds nothing while it is not in use.
type Host struct {
	load   func() (verbs.Driver, error)
	budget budget
	survey *survey
	tags   atomic.Uint64

	tidyDue atomic.Bool

	mu      sync.Mutex
	devices []*device
	probes  map[string]*queueProbe // It outlives an open device, so each is probed once.
	cm      *manager
}

// System returns the Host that the whole process shares.
func System() *Host { return system() }

var system = sync.OnceValue(func() *Host { return newHost(verbs.System, 0) })

// driver keeps the name of an internal package out of NewHost's documentation.
type driver = verbs.Driver

// NewHost returns a Host on a simulated device.
//
// Deprecated: It is exported only for verbline's own tests. Use [System].
func NewHost(d driver) *Host {
	if d == nil {
		panic("rdma: nil driver: use System")
	}
	return newHost(func() (verbs.Driver, error) { return d, nil }, 0)
}

func newHost(load func() (verbs.Driver, error), maxPinned int64) *Host {
	h := &Host{load: load, survey: newSurvey(), probes: map[string]*queueProbe{}}
	h.budget.init(load, maxPinned)
	return h
}

// WithBudget returns a Host on the same machine with a budget of its own, of
// maxPinned bytes or what the locked-memory limit allows, whichever is less.
func (h *Host) WithBudget(maxPinned int64) *Host { return newHost(notNil(h).load, maxPinned) }

// Pinned returns the bytes that are pinned, and the most that may be.
func (h *Host) Pinned() (pinned, budget int64) { return made(h).budget.state() }

// Pressed reports whether memory was refused in the last second, in which case
// borrowers should return what they are not using.
func (h *Host) Pressed() bool {
	_, pressed := notNil(h).budget.pressure.now()
	return pressed
}

// Ports lists the active ports that sel matches, or says why there are none.
func (h *Host) Ports(sel Selector) ([]Port, error) {
	if h.isZero() {
		return nil, zeroError(h)
	}
	var ports []Port
	err := h.eachPort(sel, func(_ *device, p Port) bool {
		ports = append(ports, p)
		return true
	})
	return ports, err
}

// eachPort calls visit for each usable port until it returns false.
func (h *Host) eachPort(sel Selector, visit func(*device, Port) bool) error {
	names, err := h.deviceNames(sel)
	if err != nil {
		return err
	}
	return h.eachPortOf(names, sel, visit)
}

// deviceNames lists the devices that sel matches, or says why there are none.
func (h *Host) deviceNames(sel Selector) ([]string, error) {
	driver, err := h.load()
	if err != nil {
		return nil, libraryError(err)
	}
	names, err := driver.Devices()
	switch {
	case verbs.IsShortage(err):
		return nil, opError("list devices", "", err)
	case err != nil:
		return nil, opError("list devices", "", fmt.Errorf("%w: %w", ErrNoDevice, err))
	case len(names) == 0:
		return nil, opError("list devices", "", ErrNoDevice)
	case sel.Device == "":
		return names, nil
	}
	list := sel.list()
	chosen := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !list.Has(name, 0) })
	if len(chosen) == 0 {
		return nil, &OpError{Op: "find " + sel.Device, Err: ErrNoDevice, Hint: "this host has " + strings.Join(names, ", ")}
	}
	return chosen, nil
}

func (h *Host) eachPortOf(names []string, sel Selector, visit func(*device, Port) bool) error {
	var causes []error
	found := false
	for _, name := range names {
		dev, err := h.acquire(name)
		if err != nil {
			causes = append(causes, err)
			continue
		}
		ports, err := dev.usablePorts(sel)
		causes = append(causes, err)
		found = found || len(ports) > 0
		stopped := slices.ContainsFunc(ports, func(p Port) bool { return !visit(dev, p) })
		dev.release()
		if stopped {
			break
		}
	}
	if found {
		return nil
	}
	// A device that could not be examined may work, whatever is wrong with the others.
	if i := slices.IndexFunc(causes, verbs.IsShortage); i >= 0 {
		return causes[i]
	}
	return joinCauses(causes)
}

// joinCauses is errors.Join on one line, since these errors end up in logs.
func joinCauses(causes []error) error {
	var all error
	for _, err := range causes {
		switch {
		case all == nil:
			all = err
		case err != nil:
			all = fmt.Errorf("%w; %w", all, err)
		}
	}
	return all
}

// acquire returns the named device, open. The caller must release it.
func (h *Host) acquire(name string) (*device, error) {
	driver, err := h.load()
	if err != nil {
		return nil, libraryError(err)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, dev := range h.devices {
		if dev.name == name && !dev.gone.Load() {
			dev.retain()
			return dev, nil
		}
	}
	dev, err := openDevice(h, driver, name)
	if errors.Is(err, fs.ErrPermission) {
		return nil, &OpError{Op: "open", Device: name, Err: err, Hint: "this user needs to read and write /dev/infiniband/*; " + doctorHint}
	}
	if err != nil {
		return nil, opError("open", name, err)
	}
	h.devices = append(h.devices, dev)
	return dev, nil
}

// removed retires the open device of that name, if there is one.
func (h *Host) removed(name string) {
	h.mu.Lock()
	devices := slices.Clone(h.devices)
	h.mu.Unlock()
	for _, dev := range devices {
		if dev.name == name {
			dev.remove()
		}
	}
}

// noticeRemovals retires the devices that are no longer listed, and that idle registrations
// would keep open. Some drivers tell of a removal only through the ids of connections.
func (h *Host) noticeRemovals() {
	h.mu.Lock()
	devices := slices.Clone(h.devices)
	h.mu.Unlock()
	devices = slices.DeleteFunc(devices, func(dev *device) bool { return dev.isWatched() || !h.budget.holdsIdlePins(dev) })
	if len(devices) == 0 {
		return
	}
	driver, _ := h.load() // It has opened a device by now.
	names, err := driver.Devices()
	if err != nil {
		return // The next tidy asks again.
	}
	for _, dev := range devices {
		if !slices.Contains(names, dev.name) {
			dev.remove()
		}
	}
}

// Trim gives back at once all that is pinned or open and not in use. A Host does
// this by itself: within a few seconds once it has no queue pairs, and else within a minute or so.
func (h *Host) Trim() {
	if notNil(h).isZero() {
		return
	}
	h.survey.wait()
	h.tidy(true)
}

func (h *Host) scheduleTidy() {
	if !h.tidyDue.Load() && h.tidyDue.CompareAndSwap(false, true) {
		time.AfterFunc(tidyEvery, func() {
			h.tidyDue.Store(false)
			h.noticeRemovals()
			h.tidy(false)
		})
	}
}

// tidy unpins idle memory and closes unused devices. Unless all is set, it spares
// memory that has been used since the last call.
func (h *Host) tidy(all bool) {
	if h.budget.trim(all) {
		h.scheduleTidy()
	}

	h.mu.Lock()
	defer h.mu.Unlock()
	rescan := false
	h.devices = slices.DeleteFunc(h.devices, func(dev *device) bool {
		if dev.refs.Load() > 0 {
			return false
		}
		rescan = rescan || dev.gone.Load()
		dev.close()
		return true
	})
	if rescan {
		if m, err := h.manager(); err == nil {
			m.cm.Rescan()
		}
	}
	if h.cm != nil && h.cm.closeIfIdle() {
		h.cm = nil
	}
}
