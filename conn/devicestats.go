package conn

import "github.com/verbline/verbline/internal/engine"

// DeviceStats are a [Transport]'s counters for one local device, with all its ports.
type DeviceStats struct {
	Conns     int   // Conns counts the open connections whose frames the device carries now.
	BytesSent int64 // BytesSent counts the payload that it has sent, and what it has fetched for Gets.
	Failovers int64 // Failovers counts the times that a connection has left it, or stopped striping over it, after a failure.
}

// deviceTotals holds DeviceStats by the device's name.
type deviceTotals map[string]DeviceStats

func (d deviceTotals) add(uses []engine.DeviceUse) {
	for _, use := range uses {
		total := d[use.Device]
		total.BytesSent += use.Sent
		total.Failovers += use.Failovers
		d[use.Device] = total
	}
}

func (d deviceTotals) addConns(device string, n int) {
	total := d[device]
	total.Conns += n
	d[device] = total
}

// devicesOf returns what c has done on each device. Only an engine uses any.
func devicesOf(c connection) []engine.DeviceUse {
	if s, ok := c.(*engineConn); ok {
		return s.engine.Devices()
	}
	return nil
}
