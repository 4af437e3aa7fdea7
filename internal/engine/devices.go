package engine

import "slices"

// A DeviceUse is what a connection has done on one local device.
type DeviceUse struct {
	Device          string
	Sent, Failovers int64
}

// A deviceLedger splits the connection's counters among its devices. It is brought up to
// date only when it is read or the link changes, so sending costs nothing more.
type deviceLedger struct {
	uses    []DeviceUse
	entered int64 // This much of the payload that was sent on polled links is in uses.
}

// enter adds to a device's counters. The connection's own must include sent already.
func (l *deviceLedger) enter(device string, sent, failovers int64) {
	i := slices.IndexFunc(l.uses, func(u DeviceUse) bool { return u.Device == device })
	if i < 0 {
		i, l.uses = len(l.uses), append(l.uses, DeviceUse{Device: device})
	}
	l.uses[i].Sent += sent
	l.uses[i].Failovers += failovers
	l.entered += sent
}

// settleDevices gives the newest link's device the payload that no other has been given.
func (e *Engine) settleDevices() {
	if e.port.Device == "" {
		return
	}
	c := &e.stats.Counters
	e.devices.enter(e.port.Device, c.Eager.Bytes+c.Rendezvous.Bytes+c.Direct.Bytes+c.OneSided.Bytes-e.devices.entered, 0)
}

// Devices returns the counters of each device that the connection has had a link on.
func (e *Engine) Devices() []DeviceUse {
	e.mu.Lock()
	defer e.unlock()
	e.settleDevices()
	return slices.Clone(e.devices.uses)
}
