package wire

// systemFeatures depend on the kernel. Linux lets a socket that has been reset be read
// to its end, which a tail needs once its sender has gone.
const systemFeatures = TailAtClose
